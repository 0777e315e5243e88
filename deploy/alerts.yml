# Prometheus alert rules. List this file under rule_files, and name the scrape job "abreast".
# docs/monitoring.md explains the metrics.
groups:
  - name: abreast
    rules:
      - alert: AbreastUnreachable
        expr: up{job="abreast"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Check that the server runs, and that Prometheus has its API key.

      - alert: AbreastNotStarted
        expr: abreast_started == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still building or loading its models."
          description: Read its log. `abreast build` makes the engines ahead of time.

      - alert: AbreastModelDown
        expr: abreast_model_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has no lane that is ready."
          description: /v1/lanes gives each lane's last error. Run `abreast doctor --selftest` on the board.

      - alert: AbreastLaneDown
        expr: abreast_lane_state{state="ready"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} does not come back."
          description: /v1/lanes gives its last error. Other replicas carry its load meanwhile.

      - alert: AbreastLaneRestarting
        expr: increase(abreast_lane_restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} keeps restarting."
          description: /v1/lanes gives its last error, and the server's log the earlier ones.

      - alert: AbreastDeadlinesMissed
        expr: >-
          sum without (outcome) (rate(abreast_requests_total{outcome=~"late|dropped"}[5m]))
          / sum without (outcome) (rate(abreast_requests_total{outcome=~"on_time|late|dropped"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.instance }} misses the deadline of
            {{ $value | humanizePercentage }} of its admitted requests.
          description: abreast_stage_seconds shows which stage takes the time. `abreast report --url` gives advice.

      - alert: AbreastRefusing
        expr: >-
          sum without (outcome) (rate(abreast_requests_total{outcome="refused"}[5m]))
          / sum without (outcome) (rate(abreast_requests_total[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests.
          description: abreast_refusals_total gives the reason. Send less, raise deadline_ms, or add a replica.

      # The slowdowns are of the last runs, however long ago those were, so an idle replica is left out.
      - alert: AbreastSlowerThanPredicted
        expr: >-
          abreast_slowdown_observed_ratio / abreast_slowdown_predicted_ratio > 1.2
          and rate(abreast_lane_busy_seconds_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} on {{ $labels.device }} of {{ $labels.instance }} takes
            {{ $value | printf "%.2f" }} times as long as predicted.
          description: Look for throttling, unlocked clocks and other users of the memory, then profile again.

      - alert: AbreastBandwidthNearPeak
        expr: >-
          avg_over_time(abreast_bandwidth_measured_bytes_per_second[5m])
          / ignoring (source) abreast_bandwidth_peak_bytes_per_second
          > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The memory of {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of its peak."
          description: abreast_bandwidth_outside_bytes_per_second shows how much of that is other programs.

      - alert: AbreastThrottled
        expr: max without (part) (abreast_throttled) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Heat is lowering a clock on {{ $labels.instance }}."
          description: Check the fan and the heat sink, or choose a lower power mode.

      - alert: AbreastOnFallback
        expr: abreast_model_fallback == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} is not on a device that it asked for."
          description: Its notes in /v1/models say why. Run `abreast doctor` on the board.

      - alert: AbreastReloadFailed
        expr: abreast_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last reload of {{ $labels.instance }} failed, so it serves its earlier models."
          description: Its log says why. Correct the files and reload, since a restart would fail on them too.

      - alert: AbreastProfileStale
        expr: abreast_profile_state{state="stale"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The contention profile of {{ $labels.instance }} no longer fits its models or clocks."
          description: Run `abreast profile` again, then `abreast reload`.

      - alert: AbreastCameraDown
        expr: abreast_camera_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The camera {{ $labels.camera }} on {{ $labels.instance }} sends no frames."
          description: /v1/cameras gives its last error. The server keeps trying.

      # Frames beyond the camera's own fps are not wanted, so they are left out.
      - alert: AbreastCameraSkipping
        expr: >-
          sum without (outcome) (rate(abreast_camera_frames_total{outcome!~"analysed|fps"}[5m]))
          / sum without (outcome) (rate(abreast_camera_frames_total{outcome!="fps"}[5m]))
          > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The camera {{ $labels.camera }} on {{ $labels.instance }} skips {{ $value | humanizePercentage }} of the
            frames that it is to analyse.
          description: abreast_camera_frames_total gives the reason. If that rate is enough, set the camera's fps to it.

      - alert: AbreastBrokerDown
        expr: abreast_mqtt_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not connected to its MQTT broker."
          description: /v1/cameras gives the error. The newest events wait, and older ones are lost.

      - alert: AbreastEventsLost
        expr: rate(abreast_mqtt_events_total{outcome="lost"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing events for its MQTT broker."
          description: The broker is down, too slow or refuses them. /v1/cameras and the log say which.
