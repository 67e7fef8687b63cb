"""Data that needs no download: made-up digits, shapes, scans and streets, and a few packaged digits and photos."""
