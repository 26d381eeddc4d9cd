from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
LINES = (ROOT / "requirements.txt").read_text().splitlines()

setup(
    name="easydel-like",
    version="0.3.0",
    description="Fine-tune Hugging Face language models on TPUs with JAX",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["easydel_like*"]) + find_packages("lib"),
    package_dir={"easydel_like": "easydel_like", "easydel_core": "lib/easydel_core"},
    package_data={"": ["py.typed", "*.pyi", "*.jinja", "*.css"]},
    install_requires=[line for line in LINES if line and not line.startswith("#")],
    extras_require={
        "tpu": ["jax[tpu]"],
        "gcs": ["gcsfs"],
        "tensorboard": ["tensorboardX"],
        "wandb": ["wandb>=0.32"],
        "test": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "nbclient",
            "ipykernel",
            "tensorboardX",
            "wandb>=0.32",
            "gcsfs",
        ],
        "reference": ["torch==2.13.0", "peft", "trl"],
        "docs": ["mkdocs>=1.6", "mkdocstrings-python>=2"],
        "lint": ["ruff", "mypy", "import-linter", "types-PyYAML", "types-tqdm"],
    },
    entry_points={"console_scripts": ["easydel-like = easydel_like.cli:main"]},
)
