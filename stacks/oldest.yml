# The floors in pyproject.toml, and the frameworks of their time.
channels: [conda-forge]
dependencies:
  - python=3.10
  - pytorch=2.4.1=cpu_generic*
  - numpy=1.26
  - pip
  - pip:
      - accelerate==1.0.1
      - datasets==3.1.0
      - deepspeed==0.15.4
      - filelock==3.12.0
      - lightning==2.4.0
      - optuna==4.0.0
      - peft==0.13.2
      - psutil==5.9.8
      - pydantic==2.6.4
      - pytest==8.3.3
      - pytest-xdist==3.6.1
      - setuptools==80.9.0
      - transformers==4.46.3
      - trl==0.12.2
      - wrapt==1.15.0
