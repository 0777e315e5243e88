import yaml

from tests.promtool import assert_promtool_accepts
from tests.servers import ROOT

RULES = ROOT / "deploy" / "alerts.yml"

# A sample a minute, for 70 minutes. For each alert: series, with the values of a sick node and of a healthy one.
CASES = {
    "AbreastUnreachable": {"up{": ("0x70", "1x68 0 0")},
    "AbreastNotStarted": {"abreast_started{": ("0x70", "1x50 0x19")},
    "AbreastModelDown": {'abreast_model_ready{model="yolo",': ("0x70", "1x69 0")},
    "AbreastLaneDown": {
        'abreast_lane_state{device="gpu",state="ready",': ("0x70", "1x70"),
        'abreast_lane_state{device="gpu",state="down",': ("1x70", "0x70"),
    },
    "AbreastLaneRestarting": {'abreast_lane_restarts_total{device="gpu",': ("0x60 1+1x9", "7x65 8x4")},
    "AbreastDeadlinesMissed": {
        'abreast_requests_total{model="yolo",outcome="on_time",': ("0+1000x70", "0+1000x70"),
        'abreast_requests_total{model="yolo",outcome="late",': ("0+7x70", "0+4x70"),
        'abreast_requests_total{model="yolo",outcome="dropped",': ("0+7x70", "0+4x70"),
        'abreast_requests_total{model="idle",outcome="late",': ("5x70", "5x70"),
    },
    "AbreastRefusing": {
        'abreast_requests_total{model="yolo",outcome="on_time",': ("0+1000x70", "0+1000x70"),
        'abreast_requests_total{model="yolo",outcome="refused",': ("0+60x70", "0+40x70"),
    },
    "AbreastSlowerThanPredicted": {
        'abreast_slowdown_observed_ratio{model="yolo",device="gpu",': ("1.6x70", "1.4x70"),
        'abreast_slowdown_predicted_ratio{model="yolo",device="gpu",': ("1.3x70", "1.3x70"),
        'abreast_lane_busy_seconds_total{model="yolo",device="gpu",': ("0+30x70", "0+30x70"),
        'abreast_slowdown_observed_ratio{model="idle",device="gpu",': ("2x70", "2x70"),
        'abreast_slowdown_predicted_ratio{model="idle",device="gpu",': ("1x70", "1x70"),
        'abreast_lane_busy_seconds_total{model="idle",device="gpu",': ("9x70", "9x70"),
    },
    "AbreastBandwidthNearPeak": {
        "abreast_bandwidth_measured_bytes_per_second{": ("95x70", "85x70"),
        'abreast_bandwidth_peak_bytes_per_second{source="counter",': ("100x70", "100x70"),
    },
    "AbreastThrottled": {'abreast_throttled{part="gpu",': ("1x70", "0x68 1 1")},
    "AbreastOnFallback": {'abreast_model_fallback{model="yolo",': ("1x70", "0x70")},
    "AbreastReloadFailed": {"abreast_reload_failed{": ("1x70", "0x68 1 1")},
    "AbreastProfileStale": {
        'abreast_profile_state{state="stale",': ("1x70", "0x70"),
        'abreast_profile_state{state="current",': ("0x70", "1x70"),
    },
    "AbreastCameraDown": {'abreast_camera_up{camera="gate",': ("0x70", "1x68 0 0")},
    "AbreastCameraSkipping": {
        'abreast_camera_frames_total{camera="gate",outcome="analysed",': ("0+100x70", "0+100x70"),
        'abreast_camera_frames_total{camera="gate",outcome="fps",': ("0+900x70", "0+900x70"),
        'abreast_camera_frames_total{camera="gate",outcome="overload",': ("0+20x70", "0+10x70"),
        'abreast_camera_frames_total{camera="gate",outcome="late",': ("0+20x70", "0+10x70"),
    },
    "AbreastBrokerDown": {"abreast_mqtt_connected{": ("0x70", "1x68 0 0")},
    "AbreastEventsLost": {
        'abreast_mqtt_events_total{outcome="lost",': ("0+1x70", "0x65 20x4"),
        'abreast_mqtt_events_total{outcome="published",': ("0+900x70", "0+900x70"),
    },
}


def test_promtool_accepts_the_rules():
    assert_promtool_accepts("check", "rules", RULES)


def test_each_alert_fires_once_for_the_sick_node_and_not_for_the_healthy_one(tmp_path):
    assert [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]] == list(CASES)
    tests = [
        {
            "name": alert,
            "interval": "1m",
            "input_series": [
                {"series": f'{start}job="abreast",instance="{node}"}}', "values": values}
                for start, both in series.items()
                for node, values in zip(("sick", "healthy"), both, strict=True)
            ],
            "promql_expr_test": [
                {
                    "expr": f'count by (instance) (ALERTS{{alertname="{alert}",alertstate="firing"}})',
                    "eval_time": "70m",
                    "exp_samples": [{"labels": '{instance="sick"}', "value": 1}],
                }
            ],
        }
        for alert, series in CASES.items()
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    assert_promtool_accepts("test", "rules", tmp_path / "tests.yml")
