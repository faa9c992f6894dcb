"""One self-contained HTML page. It holds no script, and loads nothing."""
