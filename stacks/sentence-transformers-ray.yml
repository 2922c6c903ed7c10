# sentence-transformers and Ray Tune, on the newest supported Python.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch=2.10.0=cpu_generic*
  - pip
  - pip:
      - accelerate==1.15.0
      - deepspeed==0.19.9
      - lightning==2.6.6
      - optuna==5.1.0
      - peft==0.21.3
      - pytest==9.2.0
      - pytest-xdist==3.9.0
      - ray[tune]==2.61.0
      - sentence-transformers==6.3.0
      - transformers==5.17.0
      - trl==1.20.0
