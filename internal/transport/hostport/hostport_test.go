package hostport

import (
	"strings"
	"testing"
)

func TestSplit(t *testing.T) {
	for address, want := range map[string]string{
		"":                  ":7",
		"nas":               "nas:7",
		"nas:":              "nas:7",
		"nas:2049":          "nas:2049",
		"\tnas : 2049/\n":   "nas:2049",
		":0":                ":0",
		"192.0.2.1:65535":   "192.0.2.1:65535",
		"[192.0.2.1]":       "192.0.2.1:7",
		"::":                "[::]:7",
		"2001:DB8::1":       "[2001:DB8::1]:7",
		"2001:db8::1:80":    "[2001:db8::1:80]:7",
		"[2001:db8::1]":     "[2001:db8::1]:7",
		"[2001:db8::1]:80":  "[2001:db8::1]:80",
		"fe80::1%eth0":      "[fe80::1%eth0]:7",
		"[fe80::1%eth0]:80": "[fe80::1%eth0]:80",
	} {
		host, port, err := Split(address, 7)
		if got := Join(host, port); err != nil || got != want {
			t.Errorf("Split(%q) = %s, %v; want %s", address, got, err, want)
		}
	}
}

func TestSplitNamesTheCure(t *testing.T) {
	const form, port = "[IPV6]:PORT", "0 to 65535"
	for address, want := range map[string]string{
		"nas:65536": port, "nas:-1": port, "nas:nfs": port, "[::1]:1:2": port,
		"[::1": form, "[::1]80": form, "::1]": form, "a b": form, "a\x1bb": form, "rdma://nas": form,
		"nas/export": form, "2001:db8::1:20049": form, "fe80::1%eth0:80": form, "nas:1:2": form,
	} {
		if _, _, err := Split(address, 7); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Split(%q) = %v; want %q in the error", address, err, want)
		}
	}
}

func FuzzSplit(f *testing.F) {
	for _, seed := range []string{"nas:1", "[fe80::1%eth0]:80", "::1", " a / "} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, address string) {
		host, port, err := Split(address, 7)
		if err != nil {
			return
		}
		if again, samePort, err := Split(Join(host, port), 8); err != nil || again != host || samePort != port {
			t.Fatalf("%q gave %q and %d, but joined and split again %q, %d, %v", address, host, port, again, samePort, err)
		}
	})
}
