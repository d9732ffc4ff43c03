"""Examples → bank → detector, on one machine."""
