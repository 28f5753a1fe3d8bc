"""What `inkmill batch` is made of: a sheet's rows, their jobs, and the record of what is done."""
