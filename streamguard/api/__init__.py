"""The public functions and classes, which `streamguard` exports. The commands and the page call them."""
