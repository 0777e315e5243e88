"""The contention report: figures, findings and advice as plain data, and that data as a page and a table."""
