package sim

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"net/netip"
	"slices"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// Linux's socket addresses.
const (
	familyInet   = 2
	familyInet6  = 10
	addressPort  = 2
	addressInet  = 4
	addressInet6 = 8
)

type socketAddress = [28]byte

// parseAddress returns the zero value for a family that it does not know.
func parseAddress(b socketAddress) netip.AddrPort {
	port := be.Uint16(b[addressPort:])
	switch binary.NativeEndian.Uint16(b[:]) {
	case familyInet:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(b[addressInet:])), port)
	case familyInet6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b[addressInet6:])), port)
	}
	return netip.AddrPort{}
}

func formatAddress(address netip.AddrPort) (b socketAddress) {
	family, offset := uint16(familyInet6), addressInet6
	switch {
	case !address.IsValid():
		return b
	case address.Addr().Is4():
		family, offset = familyInet, addressInet
	}
	binary.NativeEndian.PutUint16(b[:], family)
	be.PutUint16(b[addressPort:], address.Port())
	copy(b[offset:], address.Addr().AsSlice())
	return b
}

// standsForAny follows cma_any_addr: to rdma_cm a loopback address is a wildcard.
func standsForAny(address netip.Addr) bool { return address.IsUnspecified() || address.IsLoopback() }

func wildcardLike(address netip.Addr) netip.Addr {
	if address.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

const (
	firstUnprivilegedPort = 1024
	firstEphemeralPort    = 32768
	ephemeralPorts        = 60999 - firstEphemeralPort + 1
	maxBacklog            = 1024
)

func bindIP(c *cmCommand, request *abi.RdmaUcmBindIp) error {
	id, err := c.file.find(request.Id)
	if err != nil {
		return err
	}
	return c.cm.bind(id, parseAddress(request.Addr))
}

// bind follows rdma_bind_addr.
func (cm *connectionManager) bind(id *cmID, local netip.AddrPort) error {
	k, address := cm.kernel, local.Addr()
	var d *device
	switch {
	case !local.IsValid() || id.state != cmIdle:
		return syscall.EINVAL
	case standsForAny(address):
	case !k.isLocal(address):
		return syscall.EADDRNOTAVAIL
	default:
		if d = k.holder(address); d == nil || d.removed || d.NoRoCE {
			return syscall.ENODEV
		}
	}
	if !id.familyChosen {
		id.oneFamily = address.Is4()
	}
	port := local.Port()
	switch {
	case port == 0 && len(cm.bound) >= ephemeralPorts:
		return syscall.EADDRNOTAVAIL
	case port == 0:
		for port == 0 || cm.bound[port] != nil {
			cm.lastPort = (cm.lastPort + 1) % ephemeralPorts
			port = firstEphemeralPort + cm.lastPort
		}
	case port < firstUnprivilegedPort && !k.config.Privileged:
		return syscall.EACCES
	}
	local = netip.AddrPortFrom(address, port)
	if err := cm.checkPort(id, local, id.reuse); err != nil {
		return err
	}
	id.state, id.local, id.dev, id.holdsPort = cmBound, local, d, true
	id.remote = netip.AddrPortFrom(wildcardLike(address), 0)
	cm.bound[port] = append(cm.bound[port], id)
	return nil
}

// checkPort follows cma_check_port, which has its own errno for a clash with the wildcard.
func (cm *connectionManager) checkPort(id *cmID, local netip.AddrPort, reuse bool) error {
	for _, other := range cm.bound[local.Port()] {
		switch mine, theirs := local.Addr(), other.local.Addr(); {
		case other == id || reuse && other.reuse || id.oneFamily && other.oneFamily && mine.Is4() != theirs.Is4():
		case standsForAny(mine) || standsForAny(theirs):
			return syscall.EADDRNOTAVAIL
		case mine == theirs:
			return syscall.EADDRINUSE
		}
	}
	return nil
}

func listen(c *cmCommand, request *abi.RdmaUcmListen) error {
	id, err := c.file.find(request.Id)
	if err == nil && id.state != cmBound {
		err = c.cm.bind(id, netip.AddrPortFrom(netip.IPv4Unspecified(), 0))
	}
	if err == nil {
		err = c.cm.checkPort(id, id.local, false)
	}
	if err != nil {
		return err
	}
	if id.backlog = int(request.Backlog); id.backlog == 0 || id.backlog > maxBacklog {
		id.backlog = maxBacklog
	}
	id.state, id.reuse = cmListening, false
	return nil
}

// listener returns the identifier that takes requests for an address.
func (cm *connectionManager) listener(address netip.AddrPort) *cmID {
	for _, id := range cm.bound[address.Port()] {
		own := id.local.Addr()
		if id.state == cmListening &&
			(own == address.Addr() || standsForAny(own) && (!id.oneFamily || own.Is4() == address.Addr().Is4())) {
			return id
		}
	}
	return nil
}

func resolveIP(c *cmCommand, request *abi.RdmaUcmResolveIp) error {
	id, err := c.file.find(request.Id)
	if err != nil {
		return err
	}
	local, remote := parseAddress(request.SrcAddr), parseAddress(request.DstAddr)
	if !remote.IsValid() {
		return syscall.EINVAL
	}
	if id.state != cmBound {
		if !local.IsValid() {
			local = netip.AddrPortFrom(wildcardLike(remote.Addr()), 0)
		}
		if err := c.cm.bind(id, local); err != nil {
			return err
		}
	}
	if id.local.Addr().Is4() != remote.Addr().Is4() {
		return syscall.EINVAL
	}
	id.remote = remote
	if failure := c.cm.resolve(id); failure != 0 {
		c.cm.notify(id, AddrError, failure)
		return nil
	}
	id.state = cmAddressResolved
	c.cm.notify(id, AddrResolved, 0)
	return nil
}

// resolve finds an identifier's source address, device and neighbour.
func (cm *connectionManager) resolve(id *cmID) syscall.Errno {
	k, peer := cm.kernel, id.remote.Addr()
	if standsForAny(peer) {
		return cm.resolveLoopback(id)
	}
	route, err := k.route(peer)
	if errno, failed := errors.AsType[syscall.Errno](err); failed {
		return errno
	}
	source := id.local.Addr()
	if standsForAny(source) {
		source = route.Source
	}
	d := k.holder(source)
	switch {
	case d == nil || d.removed || d.NoRoCE:
		return syscall.ENODEV
	case k.holder(peer) == nil && peer != silentPeer:
		return syscall.ETIMEDOUT
	}
	id.local, id.dev = netip.AddrPortFrom(source, id.local.Port()), d
	return 0
}

// resolveLoopback takes the first device, preferring one that is up.
func (cm *connectionManager) resolveLoopback(id *cmID) syscall.Errno {
	if id.dev != nil {
		return 0
	}
	devices := cm.kernel.present()
	if len(devices) == 0 {
		return syscall.ENODEV
	}
	id.dev = devices[max(slices.IndexFunc(devices, func(d *device) bool { return !d.down() }), 0)]
	if id.local = netip.AddrPortFrom(netip.IPv6Loopback(), id.local.Port()); id.remote.Addr().Is4() {
		id.local = netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), id.local.Port())
	}
	return 0
}

// target returns the device that an identifier's messages go to, or nil.
func (cm *connectionManager) target(id *cmID) *device {
	if standsForAny(id.remote.Addr()) {
		return id.dev
	}
	return cm.kernel.holder(id.remote.Addr())
}

func resolveRoute(c *cmCommand, request *abi.RdmaUcmResolveRoute) error {
	id, err := c.file.find(request.Id)
	switch {
	case err != nil:
		return err
	case id.state != cmAddressResolved || request.TimeoutMs == 0:
		return syscall.EINVAL
	case !id.dev.InfiniBand && standsForAny(id.local.Addr()):
		return syscall.ENODEV // a RoCE route needs an interface
	}
	id.state, id.mtu = cmRouteResolved, id.dev.mtu()
	c.cm.notify(id, RouteResolved, 0)
	return nil
}

// setPath takes the place of resolveRoute. Of the record, only the MTU counts here.
func (cm *connectionManager) setPath(id *cmID, path *abi.IbPathRecData) error {
	const mtuByte, mtuBits = 54, 0x3f
	if id.state != cmAddressResolved || path.Flags != abi.IB_PATH_GMP|abi.IB_PATH_PRIMARY|abi.IB_PATH_BIDIRECTIONAL {
		return syscall.EINVAL
	}
	id.state, id.mtu = cmRouteResolved, abi.Bytes(&path.PathRec)[mtuByte]&mtuBits
	cm.notify(id, RouteResolved, 0)
	return nil
}

// path is the address that an identifier's queue pair sends to.
func (cm *connectionManager) path(id *cmID) abi.IbUverbsAhAttr {
	path := abi.IbUverbsAhAttr{PortNum: onlyPort}
	if !id.dev.InfiniBand {
		path.IsGlobal, path.Grh = 1, abi.IbUverbsGlobalRoute{
			Dgid: id.remote.Addr().As16(), SgidIndex: uint8(id.dev.gidIndex(id.local.Addr())),
			HopLimit: routedHopLimit, TrafficClass: id.class,
		}
	} else if peer := cm.target(id); peer != nil {
		path.Dlid, path.Grh.Dgid = peer.lid(), peer.gids[0].address.As16()
	}
	return path
}

func queryRoute(c *cmCommand, request *abi.RdmaUcmQuery) error {
	id, err := c.file.find(request.Id)
	if err != nil {
		return err
	}
	response := abi.RdmaUcmQueryRouteResp{SrcAddr: formatAddress(id.local), DstAddr: formatAddress(id.remote)}
	if d := id.dev; d != nil {
		response.NodeGuid, response.IbdevIndex, response.PortNum = d.wireGUID(), d.index, onlyPort
		path, record := c.cm.path(id), &response.IbRoute[0]
		record.Sgid, record.Dgid, record.Pkey = d.gids[path.Grh.SgidIndex].address.As16(), path.Grh.Dgid, connectx.DefaultPKey
		if id.state >= cmRouteResolved {
			response.NumPaths, record.Mtu, record.Reversible = 1, uint32(id.mtu), 1
			record.Slid, record.Dlid = bits.ReverseBytes16(d.lid()), bits.ReverseBytes16(path.Dlid)
			record.HopLimit, record.TrafficClass, record.PacketLifeTime = path.Grh.HopLimit, id.class, id.ackTimeout-1
		}
	}
	return c.reply(request.Response, abi.Bytes(&response), unsafe.Offsetof(response.IbdevIndex))
}
