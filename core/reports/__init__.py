"""The report of a job, as text, JSON and HTML, and the small files that go with a model."""
