"""Gene expression under CRISPR perturbations, and reading Perturb-seq data."""
