import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

EXTRAS = {
    "gfile": ["tensorflow>=2.19"],
    "cloud": ["obstore>=0.12", "botocore", "google-auth[requests]>=2.22"],
    "tensorboard": ["tensorboardX>=2.6", "protobuf"],
    "wandb": ["wandb>=0.32"],
    "plot": ["matplotlib"],
    # tokenizers 1 has another interface, and transformers refuses it.
    "experiments": ["scikit-learn", "grain", "huggingface_hub", "tokenizers>=0.20,<1"],
}
EXTRAS["all"] = sorted({package for packages in EXTRAS.values() for package in packages})
EXTRAS["dev"] = [
    *EXTRAS["all"],
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "safetensors", "tensorboard"),
    *("moto[s3]", "flask", "flask-cors", "boto3", "azure-storage-blob", "cryptography"),
    *("equinox", "dm-haiku", "joblib"),
    *("ruff", "mypy", "import-linter", "build", "uv"),
]

setup(
    name="jaxckpt",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "jaxckpt/__init__.py").read_text())[0],
    description="Checkpoints for JAX and Flax training, on one host or a pod",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["jaxckpt", "jaxckpt.*"]),
    package_data={"jaxckpt": ["py.typed"]},
    # The floors are those of .ci/stacks/oldest.txt.
    install_requires=[
        "absl-py>=2.0",
        "cloudpickle>=3.0",
        "dill>=0.3.8",
        "flax>=0.10.2",
        "humanize>=4.9",
        "jax>=0.5.3",
        "ml_collections>=1.0",
        "ml_dtypes>=0.4.1",
        "numpy>=1.26",
        "optax>=0.2.4",
        "orbax-checkpoint>=0.11.13",
        "pillow>=10.0",
        "pyyaml>=6.0",
        "rich>=13.7",
        "tensorstore>=0.1.74",
        "tqdm>=4.66",
        "typing_extensions>=4.12",
        "webencodings>=0.5.1",
        "xxhash>=3.2",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["jaxckpt = jaxckpt.cli:main"]},
)
