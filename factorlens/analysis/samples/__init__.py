"""The samples that analyses fit and score: their labels, splits and intervals."""
