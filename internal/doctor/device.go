package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/uverbs"
)

const addRXE = "sudo rpcping rxe add NETDEV   # Soft-RoCE, on any interface"

// devices checks each device. One that works makes the faults of the others
// mere warnings: a container is often given only some, and a spare port is often down.
func (e *exam) devices(exclusive bool) {
	infos, err := uverbs.Devices()
	switch {
	case err != nil:
		e.unexpected("devices", err)
	case len(infos) == 0 && exclusive:
		e.add(Problem, "devices", "no RDMA device is in this network namespace", "sudo rdma dev set DEVICE netns NAMESPACE   # on the host; in Kubernetes, rdma-cni does it")
	case len(infos) == 0:
		e.add(Problem, "devices", "the kernel has no RDMA device", addRXE+"; for a ConnectX card: sudo modprobe mlx5_ib"+ubuntuModules)
	}
	first, anyWorks := len(e.findings), false
	for _, info := range infos {
		anyWorks = e.device(info) || anyWorks
	}
	if e.subject = ""; anyWorks {
		excuse(e.findings[first:])
	}
}

func (e *exam) device(info uverbs.DeviceInfo) (works bool) {
	e.subject = info.Name
	node, err := e.netlink.CharDevice(info.Index)
	switch {
	case err != nil:
		e.add(Problem, "modules", "ib_uverbs is not loaded, so the device has no node", "sudo modprobe ib_uverbs")
		return false
	case errors.Is(info.Err, uverbs.ErrUnsupported):
		e.add(Problem, "driver", info.Err.Error(), addRXE)
		return false
	}
	e.ok("driver", "%s, ABI version %d", info.Driver, node.ABI)
	if !e.node(node) {
		return false
	}
	device, err := uverbs.Open(info.Name)
	if err != nil {
		e.unexpected("open", err)
		return false
	}
	defer func() { _ = device.Close() }() // it was only asked questions
	ports, err := e.netlink.Ports(info.Index)
	if err != nil {
		e.unexpected("port", err)
	}
	for _, port := range ports {
		first := len(e.findings)
		e.subject = fmt.Sprintf("%s/%d", info.Name, port.Index)
		e.port(device, port)
		works = works || healthy(e.findings[first:])
	}
	return works
}

func (e *exam) port(device *uverbs.Device, link rdmanl.Port) {
	attr, err := device.Port(link.Index)
	if err != nil {
		e.unexpected("port", err)
		return
	}
	addrs, err := device.Addrs(link.Index)
	if err != nil {
		e.unexpected("addresses", err)
		return
	}
	roce := attr.LinkLayer == uverbs.Ethernet
	if link.Netdev == "" && len(addrs) > 0 && device.Driver() != "rxe" {
		// A pod's macvlan stands on an interface of the host's.
		link.Netdev = addrs[0].Interface
	}
	state := strings.ToLower(attr.State.String())
	switch {
	case device.Driver() == "rxe" && (link.Netdev == "" || !InFirstNamespace()):
		e.add(Problem, "port", ErrRXENamespace.Error(), "docker run --network host ...   # in Kubernetes, hostNetwork: true")
		return
	case roce && link.Netdev == "":
		e.add(Problem, "port", "its interface is in another network namespace", "docker run --network host ...   # or give this namespace a macvlan or an SR-IOV function of the card")
	case attr.State == rdmanl.PortActive && roce:
		e.ok("port", "%s, RoCE on %s", state, link.Netdev)
	case attr.State == rdmanl.PortActive:
		e.ok("port", "%s, InfiniBand, LID %d", state, attr.LID)
	case roce:
		e.add(Problem, "port", state+", RoCE on "+link.Netdev, "sudo ip link set "+shellWord(link.Netdev)+" up   # and check the cable")
	default:
		e.add(Problem, "port", state+", InfiniBand", "sudo systemctl start opensm   # the fabric needs a cable and one subnet manager")
	}
	if device.Driver() == "rxe" && attr.State == rdmanl.PortActive {
		e.managementQP(device, link)
	}
	e.gids(device, link, roce, addrs)
	e.mtu(attr, link)
}

// managementQP checks the queue pair that carries connection requests. rxe fails
// it when the link goes down or the host drops one of its packets, and the kernel
// never restarts it.
func (e *exam) managementQP(device *uverbs.Device, link rdmanl.Port) {
	qps, _ := e.netlink.QPs(device.Index()) // a container is not shown the kernel's own
	if slices.ContainsFunc(qps, func(qp rdmanl.QP) bool { return qp.Type == rdmanl.TypeGSI && qp.State == rdmanl.QPError }) {
		name := shellWord(device.Name())
		e.add(Problem, "connections", "the kernel has stopped queue pair 1, as it does when the link goes down, so no connection can be made",
			"sudo rpcping rxe delete "+name+" && sudo rpcping rxe add "+shellWord(link.Netdev)+" "+name)
	}
}

// gids checks that the port has an address which rdma_cm can use from this namespace.
func (e *exam) gids(device *uverbs.Device, link rdmanl.Port, roce bool, addrs []uverbs.PortAddr) {
	entries, err := device.GIDs(link.Index)
	if err != nil {
		e.unexpected("GIDs", err)
		return
	}
	var described []string
	for _, entry := range entries {
		described = append(described, fmt.Sprintf("%v (%d, %v)", entry.Addr, entry.Index, entry.Type))
	}
	routable := func(a uverbs.PortAddr) bool { return a.GID.Type != uverbs.GIDRoCEv1 && !a.Addr.IsLinkLocalUnicast() }
	switch {
	case slices.ContainsFunc(addrs, routable):
		e.ok("GIDs", "%s", strings.Join(described, ", "))
	case !roce:
		e.add(Problem, "GIDs", "the port has no IPoIB address, so connections cannot be made; plain verbs work without one",
			"sudo modprobe ib_ipoib && sudo ip address add ADDRESS/PREFIX dev INTERFACE && sudo ip link set INTERFACE up")
	case len(entries) == 0 && device.Driver() != "rxe":
		e.add(Problem, "GIDs", "the port has none: RoCE is turned off, or this is a switchdev uplink",
			"devlink dev param show   # enable_roce must be true; under switchdev, use a virtual function")
	case link.Netdev != "":
		e.add(Problem, "GIDs", "no RoCE v2 GID but link-local ones: the interface has no IP address, or is down",
			"sudo ip address add ADDRESS/PREFIX dev "+shellWord(link.Netdev))
	}
}

// roceHeadroom is enough for the headers that the kernel subtracts from an interface's MTU.
const roceHeadroom = 104

func (e *exam) mtu(attr uverbs.PortAttr, link rdmanl.Port) {
	if attr.ActiveMTU >= attr.MaxMTU || link.Netdev == "" || attr.LinkLayer != uverbs.Ethernet {
		e.ok("MTU", "%d", attr.ActiveMTU)
		return
	}
	e.add(Warning, "MTU", fmt.Sprintf("%d, though the device can do %d, which is faster for bulk data", attr.ActiveMTU, attr.MaxMTU),
		fmt.Sprintf("sudo ip link set %s mtu %d   # only if the peers and switches take such frames too", shellWord(link.Netdev), attr.MaxMTU+roceHeadroom))
}

// shellWord quotes a name for a command that someone will paste into a shell.
func shellWord(name string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
	if strings.Trim(name, plain) == "" {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
