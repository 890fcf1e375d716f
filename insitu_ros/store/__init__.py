"""Stage two: stores the objects, learns new ones, and matches encoded frames against them."""
