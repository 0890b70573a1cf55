"""One module for each kind of page. A route gathers what its caller may see; HTML and JSON both show just that."""
