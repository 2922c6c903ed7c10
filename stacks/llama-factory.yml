# LLaMA-Factory with its own pins, on the last transformers 4.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.6.0=cpu_generic*
  - torchaudio=2.6.0=cpu*
  - torchvision=0.21.0=cpu*
  - pip
  - pip:
      - accelerate==1.11.0
      - deepspeed==0.16.9
      - lightning==2.5.6
      - llamafactory==0.9.5
      - optuna==4.5.0
      - peft==0.18.1
      - pytest==8.4.2
      - pytest-xdist==3.8.0
      - transformers==4.57.6
      - trl==0.24.0
