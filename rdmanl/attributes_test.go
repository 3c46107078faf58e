package rdmanl

import (
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"syscall"
	"testing"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"

	"github.com/verbena-rdma/verbena/internal/abi"
)

func attribute(kind uint16, parts ...[]byte) []byte {
	return nltest.MustMarshalAttributes([]netlink.Attribute{{Type: kind, Data: slices.Concat(parts...)}})
}

func u32(kind uint16, value uint32) []byte { return attribute(kind, abi.Bytes(&value)) }
func u64(kind uint16, value uint64) []byte { return attribute(kind, abi.Bytes(&value)) }
func text(kind uint16, value string) []byte {
	return attribute(kind, []byte(value+"\x00"))
}

// counterSetReply is what only a card sends. As the kernel does, it flags some
// nested attributes and not others.
var counterSetReply = attribute(abi.RDMA_NLDEV_ATTR_STAT_COUNTER, attribute(abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ENTRY,
	u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, 2),
	u32(abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ID, 7),
	attribute(abi.RDMA_NLDEV_ATTR_RES_QP|netlink.Nested,
		attribute(abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY|netlink.Nested, u32(abi.RDMA_NLDEV_ATTR_RES_LQPN, 17))),
	attribute(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTERS|netlink.Nested,
		attribute(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY|netlink.Nested,
			text(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, "out_of_buffer"),
			attribute(abi.RDMA_NLDEV_ATTR_PAD),
			u64(abi.RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, 1<<40))),
))

var infiniBandPortReply = slices.Concat(
	u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX, 1),
	u64(abi.RDMA_NLDEV_ATTR_CAP_FLAGS, 0x2651e848),
	u64(abi.RDMA_NLDEV_ATTR_SUBNET_PREFIX, 0xfe80<<48),
	u32(abi.RDMA_NLDEV_ATTR_LID, 12),
	u32(abi.RDMA_NLDEV_ATTR_SM_LID, 3),
	attribute(abi.RDMA_NLDEV_ATTR_LMC, []byte{2}),
	attribute(abi.RDMA_NLDEV_ATTR_PORT_STATE, []byte{2}),
	attribute(abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE, []byte{5}),
	text(0x3000, "an attribute of a later kernel"),
)

func decodes[T any](t *testing.T, data []byte, read func(attributes) T, want T) {
	t.Helper()
	if got, err := decode(data, read); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v and %v, want %+v", got, err, want)
	}
}

func TestRepliesThatRxeNeverSends(t *testing.T) {
	decodes(t, counterSetReply, readCounterSets,
		[]CounterSet{{ID: 7, Port: 2, QPs: []QPRange{{17, 17}}, Counters: map[string]uint64{"out_of_buffer": 1 << 40}}})
	decodes(t, infiniBandPortReply, readPort, Port{
		Index: 1, State: PortInit, PhysicalState: LinkUp,
		SubnetPrefix: 0xfe80 << 48, LID: 12, SMLID: 3, LMC: 2, Capabilities: 0x2651e848,
	})
	// The 33rd device and later ones get a major of their own and large minors.
	decodes(t, u64(abi.RDMA_NLDEV_ATTR_CHARDEV, 0x1231ff45), readCharDevice, CharDevice{Major: 0x1ff, Minor: 0x12345})
}

func TestMalformedReplyIsAnError(t *testing.T) {
	for name, data := range map[string][]byte{
		"cut short":    counterSetReply[:len(counterSetReply)-4],
		"bad table":    attribute(abi.RDMA_NLDEV_ATTR_STAT_COUNTER, []byte{0xff, 0xff, 0, 0}),
		"short number": attribute(abi.RDMA_NLDEV_ATTR_STAT_COUNTER, attribute(abi.RDMA_NLDEV_ATTR_STAT_COUNTER_ENTRY, attribute(abi.RDMA_NLDEV_ATTR_PORT_INDEX, []byte{1}))),
	} {
		if _, err := decode(data, readCounterSets); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestBadNameNeverReachesTheKernel(t *testing.T) {
	var unconnected Conn
	for _, names := range [][2]string{{"", "eth0"}, {"rxe%d", "eth0"}, {"a/b", "eth0"}, {"rxe0", "sixteen_letters_"}, {"rxe0", "eth0\x00x"}} {
		if err := unconnected.AddRXE(names[0], names[1]); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("%q: %v", names, err)
		}
	}
}

func FuzzAttributes(f *testing.F) {
	f.Add(counterSetReply)
	f.Add(infiniBandPortReply)
	loopback := abi.EncodeSockaddr(netip.MustParseAddrPort("[::1]:7"), 0)
	address := make([]byte, socketAddressSize)
	copy(address, loopback[:])
	f.Add(attribute(cmIDs.table, attribute(cmIDs.entry, attribute(abi.RDMA_NLDEV_ATTR_RES_SRC_ADDR, address))))
	f.Add(attribute(srqs.table, attribute(srqs.entry, attribute(qps.table, attribute(qps.entry, u32(abi.RDMA_NLDEV_ATTR_MAX_RANGE, 9))))))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, err := decode(data, func(a attributes) int {
			_, _, _, _, _ = readDevice(a), readPort(a), readCharDevice(a), readSystem(a), readEvent(a)
			return len(readSummary(a)) + len(readCounters(a)) + len(readCounterSets(a)) + len(contexts.readAll(a)) +
				len(pds.readAll(a)) + len(mrs.readAll(a)) + len(cqs.readAll(a)) + len(qps.readAll(a)) +
				len(srqs.readAll(a)) + len(cmIDs.readAll(a))
		})
		if err != nil && !errors.Is(err, ErrMalformed) {
			t.Fatal(err)
		}
		const headerSize = 4
		if entries > len(data)/headerSize {
			t.Fatalf("%d entries from %d bytes", entries, len(data))
		}
	})
}
