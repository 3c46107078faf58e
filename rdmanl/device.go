package rdmanl

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// Device is an RDMA device, as `rdma dev` shows it.
type Device struct {
	Index           uint32
	Name            string
	NodeGUID        uint64
	SystemImageGUID uint64
	Ports           int
	NodeType        NodeType
	Protocol        string // "roce", "ib", "iw", "opa" or "usnic"
	Firmware        string // empty on a software device
	Capabilities    uint64 // the kernel's IB_DEVICE_* bits
	// AdaptiveModeration tells whether the kernel's own users of the device
	// get adaptive interrupt moderation.
	AdaptiveModeration bool
}

func readDevice(a attributes) Device {
	return Device{
		Index:              a.u32(abi.RDMA_NLDEV_ATTR_DEV_INDEX),
		Name:               a.text(abi.RDMA_NLDEV_ATTR_DEV_NAME),
		NodeGUID:           a.u64(abi.RDMA_NLDEV_ATTR_NODE_GUID),
		SystemImageGUID:    a.u64(abi.RDMA_NLDEV_ATTR_SYS_IMAGE_GUID),
		Ports:              int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
		NodeType:           NodeType(a.u8(abi.RDMA_NLDEV_ATTR_DEV_NODE_TYPE)),
		Protocol:           a.text(abi.RDMA_NLDEV_ATTR_DEV_PROTOCOL),
		Firmware:           a.text(abi.RDMA_NLDEV_ATTR_FW_VERSION),
		Capabilities:       a.u64(abi.RDMA_NLDEV_ATTR_CAP_FLAGS),
		AdaptiveModeration: a.flag(abi.RDMA_NLDEV_ATTR_DEV_DIM),
	}
}

// Devices lists the RDMA devices in the order of their indexes.
func (c *Conn) Devices() ([]Device, error) {
	devices, err := c.devices()
	return devices, fail("list devices", err)
}

func (c *Conn) devices() ([]Device, error) {
	return list(c, newRequest(abi.RDMA_NLDEV_CMD_GET, netlink.Dump), single(readDevice))
}

// Device returns the device with the given name, or ErrNotFound.
func (c *Conn) Device(name string) (Device, error) {
	device, err := c.named(name)
	return device, fail(fmt.Sprintf("find %q", name), err)
}

func (c *Conn) named(name string) (Device, error) {
	return c.find(func(d Device) bool { return d.Name == name })
}

func (c *Conn) find(match func(Device) bool) (Device, error) {
	devices, err := c.devices()
	if err != nil {
		return Device{}, err
	}
	if i := slices.IndexFunc(devices, match); i >= 0 {
		return devices[i], nil
	}
	names := []string{"none"}
	for i, device := range devices {
		names = append(names[:i], device.Name)
	}
	return Device{}, fmt.Errorf("%w (this host has %s)", ErrNotFound, strings.Join(names, ", "))
}

// Port is one port of a device, as `rdma link` shows it.
type Port struct {
	Index         int // from 1, except on a switch
	State         PortState
	PhysicalState PhysicalState

	// Netdev and NetdevIndex name the network interface under a RoCE port.
	// They are zero if it is in another network namespace.
	Netdev      string
	NetdevIndex int

	// The rest is set on InfiniBand only.
	SubnetPrefix uint64
	LID, SMLID   uint32
	LMC          uint8
	Capabilities uint64
}

func readPort(a attributes) Port {
	return Port{
		Index:         int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
		State:         PortState(a.u8(abi.RDMA_NLDEV_ATTR_PORT_STATE)),
		PhysicalState: PhysicalState(a.u8(abi.RDMA_NLDEV_ATTR_PORT_PHYS_STATE)),
		Netdev:        a.text(abi.RDMA_NLDEV_ATTR_NDEV_NAME),
		NetdevIndex:   int(a.u32(abi.RDMA_NLDEV_ATTR_NDEV_INDEX)),
		SubnetPrefix:  a.u64(abi.RDMA_NLDEV_ATTR_SUBNET_PREFIX),
		LID:           a.u32(abi.RDMA_NLDEV_ATTR_LID),
		SMLID:         a.u32(abi.RDMA_NLDEV_ATTR_SM_LID),
		LMC:           a.u8(abi.RDMA_NLDEV_ATTR_LMC),
		Capabilities:  a.u64(abi.RDMA_NLDEV_ATTR_CAP_FLAGS),
	}
}

// Ports lists the ports of the device with the given index.
func (c *Conn) Ports(device uint32) ([]Port, error) {
	ports, err := list(c, deviceRequest(abi.RDMA_NLDEV_CMD_PORT_GET, netlink.Dump, device), single(readPort))
	return ports, c.failOn(device, "list ports", err)
}

// CharDevice is a character device under /dev/infiniband.
type CharDevice struct {
	Name         string // such as uverbs0
	ABI          uint64 // the version of the driver's interface
	DriverID     uint32 // the kernel's RDMA_DRIVER_* number
	Major, Minor uint32
}

func readCharDevice(a attributes) CharDevice {
	// The kernel's new_encode_dev splits the minor number around the major.
	number := uint32(a.u64(abi.RDMA_NLDEV_ATTR_CHARDEV))
	return CharDevice{
		Name:     a.text(abi.RDMA_NLDEV_ATTR_CHARDEV_NAME),
		ABI:      a.u64(abi.RDMA_NLDEV_ATTR_CHARDEV_ABI),
		DriverID: a.u32(abi.RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID),
		Major:    number >> 8 & 0xfff,
		Minor:    number&0xff | number>>12&0xfff00,
	}
}

// CharDevice returns the uverbs node of the device with the given index. The
// kernel loads ib_uverbs for it if need be.
func (c *Conn) CharDevice(device uint32) (CharDevice, error) {
	node, err := c.charDevice(deviceRequest(abi.RDMA_NLDEV_CMD_GET_CHARDEV, 0, device), "uverbs", "ib_uverbs")
	return node, c.failOn(device, "find the uverbs node", err)
}

// CMCharDevice returns the connection manager's node, rdma_cm. The kernel
// loads rdma_ucm for it if need be.
func (c *Conn) CMCharDevice() (CharDevice, error) {
	node, err := c.charDevice(newRequest(abi.RDMA_NLDEV_CMD_GET_CHARDEV, 0), "rdma_cm", "rdma_ucm")
	return node, fail("find the rdma_cm node", err)
}

func (c *Conn) charDevice(r request, client, module string) (CharDevice, error) {
	r.String(abi.RDMA_NLDEV_ATTR_CHARDEV_TYPE, client)
	node, err := get(c, r, readCharDevice)
	if errors.Is(err, syscall.ENOENT) {
		err = fmt.Errorf("%w (run: sudo modprobe %s)", err, module)
	}
	return node, err
}

// System holds the settings that `rdma system` shows.
type System struct {
	// SharedNamespaces is true if every network namespace sees every device,
	// and false in exclusive mode, where a device belongs to one.
	SharedNamespaces bool
	// CopyOnFork tells that registered memory is safe across fork.
	CopyOnFork bool
	// PrivilegedQKey tells that any user may choose a controlled Q_Key.
	PrivilegedQKey bool
	// Events tells that the kernel reports device events, as Linux 6.12 does.
	Events bool
}

func readSystem(a attributes) System {
	return System{
		SharedNamespaces: a.flag(abi.RDMA_NLDEV_SYS_ATTR_NETNS_MODE),
		CopyOnFork:       a.flag(abi.RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK),
		PrivilegedQKey:   a.flag(abi.RDMA_NLDEV_SYS_ATTR_PRIVILEGED_QKEY_MODE),
		Events:           a.flag(abi.RDMA_NLDEV_SYS_ATTR_MONITOR_MODE),
	}
}

// System returns the settings of the RDMA subsystem.
func (c *Conn) System() (System, error) {
	system, err := get(c, newRequest(abi.RDMA_NLDEV_CMD_SYS_GET, 0), readSystem)
	return system, fail("read system settings", err)
}
