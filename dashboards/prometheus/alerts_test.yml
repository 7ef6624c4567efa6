# For `promtool test rules`. The first mesh stays just short of every alert; the second is past all of them.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy mesh with brief trouble
    interval: 1m
    input_series:
      - {series: 'up{job="gateway", instance="a"}', values: 1x30}
      - {series: 'up{job="gateway", instance="b"}', values: 0x30}
      - {series: 'up{job="worker", instance="a"}', values: 1x16 0x3}
      - {series: 'up{job="another"}', values: 0x30}
      - {series: draftmesh_workers_ready, values: 1x19 0}
      - {series: 'draftmesh_workers_ready{model_name="on demand"}', values: 0x30}
      - {series: 'draftmesh_model_state{model_name="on demand", state="unloaded"}', values: 1x15 0x15}
      - {series: 'draftmesh_model_state{model_name="on demand", state="loading"}', values: 0x15 1x15}
      - {series: 'draftmesh_worker_model_info{instance="c", model_name="another"}', values: 1x30}
      - {series: 'draftmesh_http_responses_total{status="200"}', values: 0+882x30}
      - {series: 'draftmesh_http_responses_total{status="400"}', values: 0+100x30}
      - {series: 'draftmesh_http_responses_total{status="429"}', values: 0+9x30}
      - {series: 'draftmesh_http_responses_total{status="503"}', values: 0+9x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="5.0"}', values: 0+96x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="10.0"}', values: 0+100x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: draftmesh_worker_step_failures_total, values: 0x4 1x25}
      - {series: draftmesh_worker_preemptions_total, values: 0+5x30}
      - {series: 'draftmesh_ingest_uploads_total{outcome="refused"}', values: 0+1x30}
      - {series: 'draftmesh_ingest_uploads_total{outcome="failed"}', values: 0 1x29}
      - {series: 'draftmesh_worker_model_info{instance="a", model_name="m"}', values: 1x30}
      - {series: 'draftmesh_worker_model_info{instance="b", model_name="m"}', values: 1x30}
      - {series: 'draftmesh_worker_corpus_tokens{instance="a", kind="operator", version="1"}', values: 9x30}
      - {series: 'draftmesh_worker_corpus_tokens{instance="b", kind="operator", version="1"}', values: 9x30}
      - {series: 'draftmesh_worker_corpus_tokens{instance="a", kind="operator", version="2"}', values: _x18 9x12}
      - {series: 'draftmesh_routing_decisions_total{reason="prefix"}', values: 0+91x30}
      - {series: 'draftmesh_routing_decisions_total{reason="index_down"}', values: 0+9x30}
      - {series: draftmesh_kv_unfilled_gaps_total, values: 0x14 2x15}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}

  - name: everything wrong
    interval: 1m
    input_series:
      - {series: 'up{job="gateway"}', values: 1x5 0x25}
      - {series: 'up{job="ingest"}', values: 1x5 0x25}
      - {series: 'draftmesh_workers_ready{model_name="down"}', values: 1x5 0x25}
      - {series: 'draftmesh_model_state{model_name="down", state="unloaded"}', values: 0x30}
      - {series: 'draftmesh_model_state{model_name="down", state="unavailable"}', values: 0x5 1x25}
      - {series: 'draftmesh_model_state{model_name="on demand", state="unloaded"}', values: 1x30}
      - {series: 'draftmesh_http_responses_total{status="200"}', values: 0+978x30}
      - {series: 'draftmesh_http_responses_total{status="429"}', values: 0+11x30}
      - {series: 'draftmesh_http_responses_total{status="503"}', values: 0+11x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="5.0"}', values: 0+94x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="10.0"}', values: 0+100x30}
      - {series: 'draftmesh_request_queue_time_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: draftmesh_worker_step_failures_total, values: 0x18 1x11}
      - {series: draftmesh_worker_preemptions_total, values: 0+7x30}
      - {series: 'draftmesh_ingest_uploads_total{outcome="failed"}', values: 0x18 1x11}
      - {series: 'draftmesh_worker_model_info{instance="a", model_name="m"}', values: 1x30}
      - {series: 'draftmesh_worker_model_info{instance="b", model_name="m"}', values: 1x30}
      - {series: 'draftmesh_worker_corpus_tokens{instance="a", kind="operator", version="1"}', values: 9x30}
      - {series: 'draftmesh_routing_decisions_total{reason="prefix"}', values: 0+89x30}
      - {series: 'draftmesh_routing_decisions_total{reason="index_down"}', values: 0+11x30}
      - {series: draftmesh_kv_unfilled_gaps_total, values: 0x14 4x15}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GatewayDown"}', value: 1}
          - {labels: '{alertname="NoWorkerReady"}', value: 1}
          - {labels: '{alertname="ServiceDown"}', value: 1}
          - {labels: '{alertname="ServerErrors"}', value: 1}
          - {labels: '{alertname="RequestsRefused"}', value: 1}
          - {labels: '{alertname="LongQueue"}', value: 1}
          - {labels: '{alertname="StepsFailing"}', value: 1}
          - {labels: '{alertname="KvCacheTooSmall"}', value: 1}
          - {labels: '{alertname="UploadsFailing"}', value: 1}
          - {labels: '{alertname="CorpusNotOnEveryWorker"}', value: 1}
          - {labels: '{alertname="RoutingWithoutIndex"}', value: 1}
          - {labels: '{alertname="KvEventsLost"}', value: 1}
