package rdmacm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
)

func TestAckTimeoutRoundsUp(t *testing.T) {
	for timeout, want := range map[time.Duration]uint8{
		1: 1, 8192: 1, 8193: 2, ackTimeoutUnit << 14: 14, ackTimeoutUnit<<14 + 1: 15, maxAckTimeout: 30,
	} {
		if got := (&Config{AckTimeout: timeout}).ackTimeoutCode(); got != want {
			t.Errorf("%v has code %d; want %d", timeout, got, want)
		}
	}
}

func TestSockaddrRoundTrips(t *testing.T) {
	for _, text := range []string{"192.0.2.1:20049", "[2001:db8::1]:1", "[fe80::1%7]:65535", "[::]:0"} {
		address := netip.MustParseAddrPort(text)
		if raw, err := toSockaddr(address); err != nil || abi.DecodeSockaddr(raw) != address {
			t.Errorf("%v came back as %v, %v", address, abi.DecodeSockaddr(raw), err)
		}
	}
}

func TestRNRDelayRoundsUp(t *testing.T) {
	const us = time.Microsecond
	for delay, want := range map[time.Duration]uint8{
		0: 29, 1: 1, 10 * us: 1, 11 * us: 2, 30 * us: 3, 640 * us: 12, 641 * us: 13, 491520 * us: 31, 491521 * us: 0, maxRNRDelay: 0,
	} {
		if got := (&Config{RNRDelay: delay}).rnrTimer(); got != want {
			t.Errorf("%v has code %d; want %d", delay, got, want)
		}
	}
}
