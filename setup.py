"""What pyproject.toml cannot say: the version is package.xml's, and models/ is installed inside the package."""

from xml.etree import ElementTree

from setuptools import find_packages, setup

setup(
    version=ElementTree.parse("package.xml").findtext("version"),
    packages=[*find_packages(include=["insitu_ros*"]), "insitu_ros.models"],
    package_dir={"insitu_ros.models": "models"},
    package_data={"": ["*.xml", "static/*"], "insitu_ros.models": ["**/*"]},
)
