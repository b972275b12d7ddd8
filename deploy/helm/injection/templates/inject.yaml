{{- $api := "admissionregistration.k8s.io/v1" }}
{{- if semverCompare "<1.36.0-0" .Capabilities.KubeVersion.Version }}
{{- $api = "admissionregistration.k8s.io/v1beta1" }}
{{- end }}
{{- $repository := required "Set image.repository to where you pushed the image of deploy/Containerfile." .Values.image.repository }}
{{- $image := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
# It changes pods and not their Jobs or Deployments, which therefore stay as their owners wrote them.
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints: {{- include "injection.newPods" . | nindent 4 }}
  matchConditions:
    - name: has-no-sidecar
      expression: "!(object.spec.?initContainers.orValue([]) + object.spec.containers).exists(c, c.name == 'nearside')"
    # The validating policy refuses the others, with a message.
    - name: has-valid-sizes
      expression: >-
        {{ include "injection.isSize" (list . "memory") }} && {{ include "injection.isSize" (list . "disk") }}
        && {{ include "injection.isCpuLimit" . }}
  variables:
    {{- range $size := list "memory" "disk" }}
    - name: {{ $size }}MiB
      expression: quantity({{ include "injection.size" (list $ $size) }}.replace('B', '')).asInteger() / 1048576
    {{- end }}
    # 1.1 × cache.memory + 256 MiB, and 8 MiB of index for each GiB of disk: see docs/deployment.md.
    - name: memoryLimit
      expression: string((variables.memoryMiB * 11 + 9) / 10 + 256 + (variables.diskMiB + 127) / 128) + 'Mi'
    - name: volumeSize
      expression: string(variables.diskMiB + variables.diskMiB / 8) + 'Mi'
    # A pod keeps its Guaranteed class, and so its pinned cores, only if every container's limit equals its request.
    - name: cpuLimit
      expression: string(object.metadata.?annotations[?'nearside/cpu-limit'].orValue(''))
    - name: sharedCache
      expression: {{ include "injection.sharedCache" . | toJson }}
    # Without the Secret, the shared cache refuses the sidecar, which then reads from the store.
    - name: sharedKey
      expression: >-
        variables.sharedCache == '' ? [] : [dyn({
          'prefix': dyn('NEARSIDE_SHARED_CACHE__'),
          'secretRef': dyn({'name': dyn('nearside-shared'), 'optional': dyn(true)})
        })]
    - name: settings
      expression: >-
        [
          ['NEARSIDE_UPSTREAMS__DEFAULT__URL', {{ toJson .Values.upstream }}],
          ['NEARSIDE_SERVER__ADMIN_LISTEN', '[::]:9801'],
          ['NEARSIDE_LOG__FORMAT', 'json'],
          ['NEARSIDE_AUTH__OTHER_KEYS', string(object.metadata.?annotations[?'nearside/other-keys'].orValue('refuse'))],
          ['NEARSIDE_CACHE__MEMORY', string(variables.memoryMiB) + 'MiB']
        ]
        + (variables.diskMiB == 0 ? [] : [
          ['NEARSIDE_CACHE__DISK', string(variables.diskMiB) + 'MiB'],
          ['NEARSIDE_CACHE__DISK_PATH', '/var/cache/nearside/blocks']
        ])
        + (variables.sharedCache == '' ? [] : [['NEARSIDE_SHARED_CACHE__URL', string(variables.sharedCache)]])
        + object.metadata.?annotations[?'nearside/trace']
          .optMap(trace, [['NEARSIDE_PREFETCH__TRACE', string(trace)]]).orValue([])
    # The containers to point at the sidecar. A policy cannot see whether envFrom holds an endpoint, so a container
    # with envFrom is left alone unless nearside/containers names it.
    - name: clients
      expression: >-
        (object.spec.?initContainers.orValue([]) + object.spec.containers)
          .filter(c, !c.?env.orValue([]).exists(e, e.name.matches('^(AWS_(S3_)?|S3_)ENDPOINT(_URL)?(_S3)?$')))
          .filter(c, object.metadata.?annotations[?'nearside/containers']
            .optMap(names, c.name in names.replace(' ', '').split(','))
            .orValue(!has(c.envFrom)))
          .map(c, c.name)
  mutations:
    # JSONPatch adds only to a list or a map that exists.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          {{- /* The endpoint is S3's alone, so that STS and other services are still reached directly. In Polars and
          others it beats an endpoint in the code, so the sidecar refuses other stores' keys. Its last slash lets the
          sidecar see that a request lacks its bucket. */}}
          {{- range $list := list "initContainers" "containers" }}
          + object.spec.?{{ $list }}.orValue([]).transformList(i, c, c.name in variables.clients && !has(c.env),
            JSONPatch{op: 'add', path: '/spec/{{ $list }}/' + string(i) + '/env', value: []})
          {{- range $name, $value := dict "AWS_ENDPOINT_URL_S3" "http://127.0.0.1:9800/" "AWS_ALLOW_HTTP" "true" }}
          + object.spec.?{{ $list }}.orValue([]).transformList(i, c,
            c.name in variables.clients && !c.?env.orValue([]).exists(e, e.name == '{{ $name }}'),
            JSONPatch{
              op: 'add',
              path: '/spec/{{ $list }}/' + string(i) + '/env/-',
              value: {'name': '{{ $name }}', 'value': '{{ $value }}'}
            })
          {{- end }}
          {{- end }}
          + [
            JSONPatch{op: 'add', path: '/metadata/labels/nearside~1sidecar', value: 'true'},
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {
              'name': dyn('nearside-cache'),
              'emptyDir': dyn({'sizeLimit': variables.volumeSize})
            }},
            JSONPatch{op: 'add', path: '/spec/initContainers/0', value: {
              'name': dyn('nearside'),
              'image': dyn({{ toJson $image }}),
              'restartPolicy': dyn('Always'),
              'env': dyn(variables.settings.map(each, {'name': each[0], 'value': each[1]})),
              'envFrom': dyn([dyn({'secretRef': {'name': dyn('nearside'), 'optional': dyn(true)}})] + variables.sharedKey),
              'ports': dyn([{'name': dyn('nearside-admin'), 'containerPort': dyn(9801)}]),
              'startupProbe': dyn({
                'httpGet': dyn({'path': dyn('/readyz'), 'port': dyn(9801)}),
                'periodSeconds': dyn(1),
                'failureThreshold': dyn(120)
              }),
              'livenessProbe': dyn({
                'httpGet': dyn({'path': dyn('/healthz'), 'port': dyn(9801)}),
                'timeoutSeconds': dyn(5),
                'failureThreshold': dyn(6)
              }),
              'resources': dyn({
                'requests': {
                  'cpu': variables.cpuLimit == '' ? {{ toString .Values.cpu | toJson }} : string(variables.cpuLimit),
                  'memory': string(variables.memoryLimit),
                  'ephemeral-storage': string(variables.volumeSize)
                },
                'limits': variables.cpuLimit == ''
                  ? {'memory': string(variables.memoryLimit)}
                  : {'memory': string(variables.memoryLimit), 'cpu': string(variables.cpuLimit)}
              }),
              'securityContext': dyn({
                'runAsNonRoot': dyn(true),
                'runAsUser': dyn(65532),
                'runAsGroup': dyn(65532),
                'readOnlyRootFilesystem': dyn(true),
                'allowPrivilegeEscalation': dyn(false),
                'capabilities': dyn({'drop': ['ALL']}),
                'seccompProfile': dyn({'type': 'RuntimeDefault'})
              }),
              'volumeMounts': dyn([{'name': 'nearside-cache', 'mountPath': '/var/cache/nearside'}])
            }}
          ]
{{- include "injection.bindings" (list . $api "MutatingAdmissionPolicy") }}
