package sim

import (
	"fmt"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// device is one adapter, with one port.
type device struct {
	DeviceConfig
	position  int
	index     uint32
	addresses []netip.Addr
	gids      []gid
	adapter   *connectx.Adapter
	contexts  []*context
	removed   bool

	lastDomain  uint32
	lastVariant uint8
	cachedKeys  []*connectx.Key // of regions that were deregistered
}

type gid struct {
	address netip.Addr // always 16 bytes
	kind    uint32
}

func (g gid) routable() bool { return g.kind == abi.IB_UVERBS_GID_TYPE_ROCE_V2 }

const (
	onlyPort      = 1
	pkeyTableSize = 128
	subnetPrefix  = 0xfe80 << 48
	mtu4096       = 5
	portDown      = 1
	portActive    = 4
	physicalDown  = 3
	physicalUp    = 5
	firstIfindex  = 2
	uverbsMajor   = 231
	uverbsMinor   = 192
	subnetManager = 1
)

func (k *Kernel) newDevice(position int, shape DeviceConfig) *device {
	d := &device{DeviceConfig: shape, position: position, index: k.lastIndex}
	k.lastIndex++
	if !d.NoAddresses {
		d.addresses = []netip.Addr{hostIn(fabric4, position+1), hostIn(fabric6, position+1)}
	}
	d.adapter = k.fabric.AddAdapter(connectx.AdapterSpec{
		Memory: processMemory{}, PageSize: k.config.PageSize, MTU: d.MTU, LID: d.lid(), WriteCombining: !d.NoWriteCombining, ECE: d.ece(),
	})
	switch {
	case d.InfiniBand:
		d.addGID(d.linkLocal(), abi.IB_UVERBS_GID_TYPE_IB)
	case !d.NoRoCE:
		// As on a real port, the first entries are the ones that do not route.
		for _, address := range append([]netip.Addr{d.linkLocal()}, d.addresses...) {
			d.addGID(address, abi.IB_UVERBS_GID_TYPE_ROCE_V1)
			d.addGID(address, abi.IB_UVERBS_GID_TYPE_ROCE_V2)
		}
	}
	return d
}

func (d *device) addGID(address netip.Addr, kind uint32) {
	g := gid{netip.AddrFrom16(address.As16()), kind}
	_ = d.adapter.SetGID(len(d.gids), connectx.GID{Address: address.As16(), MAC: d.mac(), RoCEv2: g.routable()}) // the table has room
	d.gids = append(d.gids, g)
}

func (d *device) linkLocal() netip.Addr {
	return netip.AddrFrom16([16]byte(be.AppendUint64(be.AppendUint64(nil, subnetPrefix), d.guid())))
}

func (d *device) down() bool      { return !d.adapter.LinkUp() }
func (d *device) node() string    { return fmt.Sprintf("uverbs%d", d.position) }
func (d *device) netdev() string  { return fmt.Sprintf("sim%d", d.position) }
func (d *device) ifindex() uint32 { return uint32(firstIfindex + d.position) }
func (d *device) guid() uint64    { return 0x0200_5eff_fe10_0001 + uint64(d.position) }
func (d *device) mac() [6]byte    { return [6]byte{0x02, 0x00, 0x5e, 0x10, 0, byte(d.position + 1)} }

func (d *device) lid() uint16 {
	if !d.InfiniBand {
		return 0
	}
	return subnetManager + 1 + uint16(d.position)
}

// mtu is the kernel's ib_mtu, in which 1 is 256 bytes.
func (d *device) mtu() uint8 { return uint8(bits.Len(uint(d.MTU / 256))) }

func (d *device) portState() (logical, physical uint8) {
	if d.down() {
		return portDown, physicalDown
	}
	return portActive, physicalUp
}

func (d *device) gid(index int) (gid, bool) {
	if index >= len(d.gids) {
		return gid{}, false
	}
	return d.gids[index], true
}

// gidIndex returns the entry that rdma_cm uses for one of the device's addresses.
func (d *device) gidIndex(address netip.Addr) int {
	return max(0, slices.Index(d.gids, gid{netip.AddrFrom16(address.As16()), abi.IB_UVERBS_GID_TYPE_ROCE_V2}))
}

func (k *Kernel) present() []*device {
	return slices.DeleteFunc(slices.Clone(k.devices), func(d *device) bool { return d.removed })
}

// named returns the device of a name. Naming another is a mistake in the test.
func (k *Kernel) named(name string) *device {
	for _, d := range k.devices {
		if d.Name == name {
			return d
		}
	}
	panic("sim: no device is named " + name)
}

// RemoveDevice unplugs a device. Its rdma_cm identifiers get DEVICE_REMOVAL,
// its objects die, its doorbells go nowhere, and its commands fail with EIO.
func (k *Kernel) RemoveDevice(name string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if d := k.named(name); !d.removed {
		k.cm.deviceRemoved(d)
		k.unplug(d)
		k.announce(d, abi.RDMA_UNREGISTER_EVENT)
	}
}

// HideDevice takes a device off the netlink list and out of /dev, and tells its
// users nothing. Deleting an rxe device does this if rdma_cm was loaded first.
func (k *Kernel) HideDevice(name string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	d := k.named(name)
	d.removed = true
	d.adapter.SetLink(false)
}

// RestoreDevice plugs a removed device in again, under a new index.
func (k *Kernel) RestoreDevice(name string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if old := k.named(name); old.removed {
		k.unplug(old)
		k.devices[old.position] = k.newDevice(old.position, old.DeviceConfig)
		k.announce(k.devices[old.position], abi.RDMA_REGISTER_EVENT)
	}
}

func (k *Kernel) unplug(d *device) {
	d.removed = true
	d.adapter.SetLink(false)
	for _, ctx := range slices.Clone(d.contexts) {
		ctx.disassociate()
	}
}

// SetLink takes a device's port down or up. While it is down, nothing leaves or arrives.
func (k *Kernel) SetLink(name string, up bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	d := k.named(name)
	if d.removed || d.down() != up {
		return
	}
	event := EventPortError
	if up {
		event = EventPortActive
	}
	d.raise(event)
	d.adapter.SetLink(up)
}

// RaisePortEvent sends an asynchronous event about its port to each user of a device.
func (k *Kernel) RaisePortEvent(name string, event Event) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.named(name).raise(event)
}

func (d *device) raise(event Event) {
	for _, ctx := range d.contexts {
		for _, file := range ctx.eventFiles {
			if file.async {
				file.push(queuedEvent{element: onlyPort, event: event})
			}
		}
	}
}
