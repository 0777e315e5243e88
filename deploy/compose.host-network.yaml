# deploy/up.sh adds this where Docker cannot make a bridge network, and sets the two variables from ABREAST_PUBLISH.
services:
  server:
    network_mode: host
    ports: !reset []
    command: >-
      serve ${ABREAST_CONFIG:-}
      --host ${ABREAST_LISTEN_ADDRESS:?run deploy/up.sh} --port ${ABREAST_LISTEN_PORT:?run deploy/up.sh}
    healthcheck: # the image's own asks 127.0.0.1:8000, which may now be another program; its timings still apply
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h; c = h.HTTPConnection('${ABREAST_LISTEN_ADDRESS}', ${ABREAST_LISTEN_PORT});
          c.request('GET', '/v2/health/ready'); exit(c.getresponse().status != 200)
