"""What several plugins need where a framework has no public way to do something."""
