// Package hostport reads network addresses as people type them.
package hostport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unicode"
)

// Split reads HOST, HOST:PORT, [IPV6], [IPV6]:PORT, a bare IPv6 address or
// :PORT. Spaces around the parts and a trailing slash are ignored. The host is
// empty if the address names none.
func Split(address string, defaultPort uint16) (host string, port uint16, err error) {
	host, portText, err := cut(strings.TrimRight(strings.TrimSpace(address), "/"))
	if err != nil {
		return "", 0, fmt.Errorf("bad address %q: %w", address, err)
	}
	if portText == "" {
		return host, defaultPort, nil
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("bad address %q: the port must be a number from 0 to 65535", address)
	}
	return host, uint16(number), nil
}

// Join is the inverse of Split.
func Join(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

var errForm = errors.New("write HOST, HOST:PORT or [IPV6]:PORT")

func cut(address string) (host, port string, err error) {
	if inside, ok := strings.CutPrefix(address, "["); ok {
		host, rest, closed := strings.Cut(inside, "]")
		port, hasPort := strings.CutPrefix(strings.TrimSpace(rest), ":")
		if !closed || !hasPort && port != "" {
			return "", "", errForm
		}
		return checked(host, port)
	}
	if strings.Count(address, ":") > 1 {
		return checked(address, "")
	}
	host, port, _ = strings.Cut(address, ":")
	return checked(host, port)
}

func checked(host, port string) (string, string, error) {
	host, port = strings.TrimSpace(host), strings.TrimSpace(port)
	if strings.ContainsAny(host, "[]/") || strings.HasPrefix(port, "//") || strings.ContainsFunc(host, isBlank) {
		return "", "", errForm
	}
	if _, zone, _ := strings.Cut(host, "%"); strings.Contains(zone, ":") {
		return "", "", errForm
	}
	if _, err := netip.ParseAddr(host); err != nil && strings.Contains(host, ":") {
		return "", "", errForm
	}
	return host, port, nil
}

func isBlank(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }
