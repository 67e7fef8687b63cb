"""What every script would write identically. Knows no method and runs no loop."""
