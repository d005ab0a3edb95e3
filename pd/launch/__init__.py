"""`pd launch`: a cluster on many hosts, from one file, over ssh."""
