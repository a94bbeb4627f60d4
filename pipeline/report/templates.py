"""The pages' templates. Whatever they are given is escaped, so that users' names stay text."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from pipeline.core.names import counted


def template(name: str) -> Template:
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(name, globals={"counted": counted})
