"""The kinds of block of which q is a product, each behind `block.Block`."""
