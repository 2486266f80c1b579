"""`afield check`: the report on a data set, its deep checks and the files that it writes."""
