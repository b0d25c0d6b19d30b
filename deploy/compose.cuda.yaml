# Goes on top of compose.yaml. The host needs NVIDIA's driver and Container Toolkit.
services:
  outboard:
    image: outboard:cuda${OUTBOARD_CUDA:-12}
    build:
      target: cuda
      args:
        CUDA: ${OUTBOARD_CUDA:-12}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
