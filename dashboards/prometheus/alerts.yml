groups:
  - name: draftmesh
    rules:
      - alert: GatewayDown
        expr: absent(up{job="gateway"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers.
          action: Read the last line of the gateway's log, and restart it.

      - alert: NoWorkerReady
        expr: |
          draftmesh_workers_ready == 0
            unless ignoring (state) draftmesh_model_state{state=~"unloaded|loading"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The gateway has no backend for the model in the labels, so all its requests fail.
          action: Read the error of a request for the model, and the workers' logs. A new worker may still be loading its model.

      - alert: ServiceDown
        expr: up{job=~"worker|ingest|kv-index"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker, ingest or kv-index does not answer.
          action: Read the log of the instance in the labels, and restart it.

      - alert: ServerErrors
        expr: |
          sum(rate(draftmesh_http_responses_total{status=~"5.."}[5m]))
            / sum(rate(draftmesh_http_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of responses are 5xx.
          action: Read the gateway's log for a 500. For any other status, check the workers, ingest and the store.

      - alert: RequestsRefused
        expr: |
          sum(rate(draftmesh_http_responses_total{status="429"}[5m]))
            / sum(rate(draftmesh_http_responses_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests find the queues full.
          action: Add workers. Raise --max-waiting only if the load comes in short bursts.

      - alert: LongQueue
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (rate(draftmesh_request_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over 5 s for a place in a batch.
          action: Add workers, or raise --max-running if KV pages are free.

      - alert: StepsFailing
        expr: increase(draftmesh_worker_step_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A step failed, and with it every request in its batch.
          action: Find "step failed" in that worker's log, and report the traceback.

      - alert: KvCacheTooSmall
        expr: rate(draftmesh_worker_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker keeps pausing requests for lack of KV pages, and computes them again.
          action: Raise --kv-cache-gb or lower --max-running.

      - alert: UploadsFailing
        expr: increase(draftmesh_ingest_uploads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An upload failed through no fault in its content. The previous version is still in service.
          action: Read ingest's log, check that the store is up and has room, and upload again.

      - alert: CorpusNotOnEveryWorker
        expr: |
          count by (model_name, version) (
            draftmesh_worker_corpus_tokens{kind="operator"}
              * on (instance) group_left (model_name) draftmesh_worker_model_info
          ) < on (model_name) group_left count by (model_name) (draftmesh_worker_model_info)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers hold different versions of a corpus. Output is the same, but some draft less well.
          action: Look for "corpus refused" or "cannot refresh corpora" in the workers' logs.

      - alert: RoutingWithoutIndex
        expr: |
          sum(rate(draftmesh_routing_decisions_total{reason="index_down"}[5m]))
            / sum(rate(draftmesh_routing_decisions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of requests are routed by load alone, because kv-index does not answer in time.
          action: Check that the gateway reaches --kv-index-url, and that kv-index has a core to run on.

      - alert: KvEventsLost
        expr: increase(draftmesh_kv_unfilled_gaps_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: kv-index keeps losing events, and each time forgets what that engine has cached.
          action: Give each engine a replay endpoint that kv-index can reach.
