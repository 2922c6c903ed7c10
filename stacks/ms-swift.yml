# ms-swift, on an early transformers 5.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch=2.8.0=cpu_generic*
  - pip
  - pip:
      - accelerate==1.13.0
      - deepspeed==0.18.9
      - lightning==2.6.1
      - ms-swift==4.6.0
      - optuna==5.1.0
      - peft==0.19.1
      - pytest==9.2.0
      - pytest-xdist==3.9.0
      - transformers==5.6.2
      - trl==0.29.1
