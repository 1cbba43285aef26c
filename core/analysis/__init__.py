"""The commands that only read (inspect and compare), and the HTML form of a report."""
