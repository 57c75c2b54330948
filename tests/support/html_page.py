"""A minimal parser for assertions on HTML reports."""

from html.parser import HTMLParser


class HtmlPage(HTMLParser):
    """`tags` lists the (name, attributes) of each start tag in the file, and `text` is its concatenated text."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data
