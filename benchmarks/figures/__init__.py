"""One module for each picture of docs/papers.md. Its draw(figure) also prints the figures."""
