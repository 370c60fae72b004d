# Alert rules for the metrics of `tokensan run --metrics-port`. List this file in `rule_files`.
groups:
  - name: tokensan
    rules:
      - alert: TokensanNaNLogits
        expr: |
          sum by (job, instance) (
            increase(tokensan_faulty_requests_total{cause="nan_logits"}[5m])
          ) > 0
        labels: {severity: page}
        annotations:
          summary: Requests on {{ $labels.instance }} met NaN or infinite logits
          description: In Jaeger, search for the tag tokensan.cause=nan_logits.

      - alert: TokensanEngineStalled  # raise the limit if one honest step can take this long
        expr: max by (job, instance) (tokensan_last_step_age_seconds) > 60
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The engine on {{ $labels.instance }} has requests and runs no step, or is frozen
          description: "`py-spy dump` on its processes shows where they are stuck."

      - alert: TokensanBrokenWeightFailsRequests
        expr: |
          sum by (job, instance) (
            increase(tokensan_faulty_requests_total{cause="broken_weight"}[5m])
          ) > 0
        labels: {severity: page}
        annotations:
          summary: Requests on {{ $labels.instance }} met a broken weight
          description: The server's log names the parameter.

      - alert: TokensanBrokenWeightFound  # it may be one adapter's, or about to be loaded again
        expr: |
          sum by (job, instance) (
            increase(tokensan_faults_total{cause="broken_weight", action="observed"}[30m])
          ) > 0
        labels: {severity: ticket}
        annotations:
          summary: A weight on {{ $labels.instance }} is not finite, or is all zero

      - alert: TokensanKVMismatch
        expr: |
          sum by (job, instance) (
            increase(tokensan_faulty_requests_total{cause="kv_mismatch"}[5m])
          ) > 0
        labels: {severity: page}
        annotations:
          summary: A request on {{ $labels.instance }} read KV that its tokens did not make
          description: In Jaeger, search for the tag tokensan.cause=kv_mismatch.

      - alert: TokensanEngineFault  # every other cause, but for those that a request can bring
        expr: |
          sum by (job, instance, cause) (
            increase(tokensan_faulty_requests_total{
              cause!~"nan_logits|broken_weight|kv_mismatch|all_masked_logits|parameter_overflow|caller_supplied|position_overflow|beyond_tokenizer"
            }[30m])
          ) > 0
        labels: {severity: ticket}
        annotations:
          summary: The engine on {{ $labels.instance }} made invalid ids ({{ $labels.cause }})

      - alert: TokensanNotGuarding  # adapter "torch" is only the last line, at the embedding
        expr: |
          sum by (job, instance) (tokensan_probes_missing) > 0
          or (
            sum by (job, instance) (tokensan_policy)
            unless sum by (job, instance) (tokensan_probes_attached{mode="guard", adapter!="torch"}) > 0
          )
        for: 30m  # longer than the model takes to load
        labels: {severity: ticket}
        annotations:
          summary: Probes are missing on {{ $labels.instance }}; run tokensan doctor

      - alert: TokensanProbeErrors
        expr: increase(tokensan_probe_errors_total[30m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: A probe on {{ $labels.instance }} failed, so ids may have passed unchecked

      - alert: TokensanLosingEvidence
        expr: |
          sum by (job, instance) (increase(tokensan_records_dropped_total{reason="unwritable"}[30m])) > 0
          or sum by (job, instance) (increase(tokensan_spans_dropped_total[30m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: Records or spans from {{ $labels.instance }} are being lost
