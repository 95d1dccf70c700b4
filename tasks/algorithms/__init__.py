"""The usual candidates for `fl.compare`."""
