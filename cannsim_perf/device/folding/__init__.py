"""Long phases of an operator: once the waves of tiles have settled, the rest are timed from them."""
