"""What every script would write identically. Knows no method and runs no loop."""

__version__ = "0.2.0"
