"""CEL expressions, as `invariant` rules and bisect take them."""
