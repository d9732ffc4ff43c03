"""The version of the distribution. It is a constant, so that a checkout that is not installed reports it too."""

__version__ = "0.6.0"
