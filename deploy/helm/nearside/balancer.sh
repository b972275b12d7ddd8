#!/bin/bash
# balancer.sh CONFIG FOLDER SERVICE: runs HAProxy beside one node, with a server for each pod of the headless SERVICE.
#
# HAProxy places a server on its ring by the server's id. Its own discovery would hand out ids in the order of a DNS
# answer, and `hash-key addr` would move a node's stripes whenever its pod gets a new address. So each id follows from
# the name of the machine, which every balancer tells the others.
#
# Each node checks and looks up every other, so both costs grow with the square of the cluster, and are paced:
#
# | Nodes       | Checks each node every | Looks for new nodes every |
# | 12 or fewer | 0.25 s                 | 2 s                       |
# | 100         | 2 s                    | 4 s                       |
# | 1,000       | 20 s                   | 30 s                      |
#
# With 1,000 nodes, DNS then carries 0.5 MB/s in all, and a balancer takes about 55 MB. A request does not wait for a
# check: it moves to the next node at once if its owner refuses the connection, after 0.5 s if the machine is gone, and
# after 2 s if the owner is silent. When the list of nodes changes, HAProxy reloads, and requests under way finish.
set -u
config=$1 folder=$2 service=$3
export LC_ALL=C
digest=$(sha256sum <<<"$NODE_NAME")
export IDENTITY="$((16#${digest:0:12} % 1000000 + 1)) $NODE_NAME"
declare -A identities=(["$POD_IP"]=$IDENTITY)

# Prints "ADDRESS ID NAME", if the balancer at this address answers.
ask() {
  local reply
  exec 3<>"/dev/tcp/$1/9811" || return 0
  printf 'GET /identity HTTP/1.0\r\n\r\n' >&3
  read -rd '' reply <&3
  if [[ ${reply##*$'\n'} =~ ^[1-9][0-9]{0,6}\ [a-z0-9.-]+$ ]]; then echo "$1 ${BASH_REMATCH[0]}"; fi
}
export -f ask

discover() {
  local answer address identity unknown=()
  local -A listed=(["$POD_IP"]=$IDENTITY)
  # While DNS fails, the nodes stay as they were.
  answer=$(getent hosts "$service") || return 0
  while read -r address _; do
    if [[ $address == "$POD_IP" ]]; then
      continue
    elif [[ ${identities[$address]:-} ]]; then
      listed[$address]=${identities[$address]}
    else
      unknown+=("$address")
    fi
  done <<<"$answer"
  # Two known addresses are asked again, in case one has passed to another machine between two look-ups.
  # shellcheck disable=SC2016
  while read -r address identity; do
    listed[$address]=$identity
  done < <(
    { shuf -n 2 -e "${!listed[@]}" && printf '%s\n' "${unknown[@]}"; } |
      xargs -r -n 1 -P 16 timeout 1 bash -c 'ask "$0"' 2>/dev/null
  )
  identities=()
  for address in "${!listed[@]}"; do identities[$address]=${listed[$address]}; done
}

render() {
  local id name address last_id=0 last_name='' count=${#identities[@]}
  cat "$config"
  # Every node checks every other, so the interval grows with the cluster: a node gets 50 checks a second at most.
  echo "  default-server inter $((count > 12 ? count * 20 : 250))ms"
  for address in "${!identities[@]}"; do echo "${identities[$address]} $address"; done | sort -k1,1n -k2 |
    while read -r id name address; do
      # DNS may still list a machine's old pod, and two names may have the same id. All balancers decide alike.
      [[ $name != "$last_name" ]] || continue
      last_id=$((id > last_id ? id : last_id + 1)) last_name=$name
      echo "  server $name $address:9800 port 9801 id $last_id"
    done
}

follow() {
  local wanted
  while sleep $((2 + ${#identities[@]} / 35)) && kill -0 $$ 2>/dev/null; do
    discover
    wanted=$(render)
    [[ $wanted != "$(<"$folder/haproxy.cfg")" ]] || continue
    echo "$wanted" >"$folder/next.cfg" && mv "$folder/next.cfg" "$folder/haproxy.cfg" && kill -USR2 $$
  done
}

discover
render >"$folder/haproxy.cfg"
follow &
exec haproxy -W -db -f "$folder/haproxy.cfg"
