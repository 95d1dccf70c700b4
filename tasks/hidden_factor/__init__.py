"""Fu et al.'s classification by a hidden factor, and its kinds of item."""
