# For cameras and a broker on the board itself. Copy this to compose.override.yaml, and delete what you do not have.
services:
  server:
    devices: # a USB camera
      - /dev/video0
    volumes: # a CSI camera. Without create_host_path, Docker would put a folder in the place of a missing socket
      - { type: bind, source: /tmp/argus_socket, target: /tmp/argus_socket, bind: { create_host_path: false } }
    extra_hosts: # a broker
      - host.docker.internal:host-gateway
