"""The Hodgkin-Huxley neuron."""
