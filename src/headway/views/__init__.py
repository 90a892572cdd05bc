"""Pages and pictures that show what a model does. Each page is one file that opens offline."""
