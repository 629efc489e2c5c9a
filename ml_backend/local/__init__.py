"""`bfal up`: a private Label Studio, and a source project made from a directory of images."""
