# A source checkout finds the generated `msg`, `srv` and `action` modules, which are installed under the same name.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)
