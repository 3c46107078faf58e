package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/provider/mlx5"
	"github.com/verbena-rdma/verbena/internal/provider/rxe"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmanl"
)

var drivers = []*provider.Driver{&mlx5.Driver, &rxe.Driver}

var driverNames = []string{
	abi.RDMA_DRIVER_MLX5: "mlx5", abi.RDMA_DRIVER_MLX4: "mlx4", abi.RDMA_DRIVER_CXGB3: "cxgb3",
	abi.RDMA_DRIVER_CXGB4: "cxgb4", abi.RDMA_DRIVER_MTHCA: "mthca", abi.RDMA_DRIVER_BNXT_RE: "bnxt_re",
	abi.RDMA_DRIVER_OCRDMA: "ocrdma", abi.RDMA_DRIVER_NES: "nes", abi.RDMA_DRIVER_IRDMA: "irdma",
	abi.RDMA_DRIVER_VMW_PVRDMA: "vmw_pvrdma", abi.RDMA_DRIVER_QEDR: "qedr", abi.RDMA_DRIVER_HNS: "hns",
	abi.RDMA_DRIVER_USNIC: "usnic", abi.RDMA_DRIVER_RXE: "rxe", abi.RDMA_DRIVER_HFI1: "hfi1",
	abi.RDMA_DRIVER_QIB: "qib", abi.RDMA_DRIVER_EFA: "efa", abi.RDMA_DRIVER_SIW: "siw",
	abi.RDMA_DRIVER_ERDMA: "erdma", abi.RDMA_DRIVER_MANA: "mana",
}

// DeviceInfo describes a device that the kernel has, usable or not.
type DeviceInfo struct {
	Name     string // such as mlx5_0
	Driver   string // such as mlx5
	Index    uint32 // the kernel's, as in package rdmanl
	NodeGUID uint64
	// Active tells whether any port can carry data now.
	Active bool
	// Err is why this process cannot use the device, with the cure; or nil.
	Err error
}

// candidate is a listed device. Only what is needed is asked of it, since on a card
// the state of each port costs firmware commands.
type candidate struct {
	DeviceInfo
	netlink *rdmanl.Conn
	path    string
	driver  *provider.Driver
}

// Devices lists the devices of this network namespace. Those that have another
// driver, or that this process may not open, are listed with the reason. On a
// Linux without RDMA support the list is empty.
func Devices() ([]DeviceInfo, error) {
	kernel := sys.Current()
	var devices []DeviceInfo
	err := withCandidates(func(candidates []candidate) error {
		for _, c := range candidates {
			var file sys.File
			if file, c.Err = c.openFile(kernel); c.Err == nil {
				c.Err = file.Close()
			}
			c.Active = c.hasActivePort()
			devices = append(devices, c.DeviceInfo)
		}
		return nil
	})
	if err != nil && !errors.Is(err, rdmanl.ErrUnavailable) {
		return nil, &OpError{Op: "list RDMA devices", Err: err}
	}
	return devices, nil
}

func withCandidates(use func([]candidate) error) error {
	conn, err := rdmanl.Dial()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	devices, err := conn.Devices()
	if err != nil {
		return err
	}
	candidates := make([]candidate, len(devices))
	for i, device := range devices {
		candidates[i] = candidate{DeviceInfo: DeviceInfo{Name: device.Name, Index: device.Index, NodeGUID: device.NodeGUID}, netlink: conn}
	}
	return use(candidates)
}

func (c *candidate) hasActivePort() bool {
	ports, _ := c.netlink.Ports(c.Index) // a device that has just gone has none
	return slices.ContainsFunc(ports, func(p rdmanl.Port) bool { return p.State == rdmanl.PortActive })
}

func (c *candidate) findDriver() error {
	node, err := c.netlink.CharDevice(c.Index)
	if err != nil {
		return fmt.Errorf("it has no verbs interface (try: sudo modprobe ib_uverbs): %w", err)
	}
	c.path = "/dev/infiniband/" + node.Name
	c.Driver = nameOf(driverNames, "number", node.DriverID)
	i := slices.IndexFunc(drivers, func(d *provider.Driver) bool { return d.ID == node.DriverID })
	if i < 0 {
		return fmt.Errorf("%w: its driver is %s, and Verbena drives mlx5 and rxe", ErrUnsupported, c.Driver)
	}
	if c.driver = drivers[i]; node.ABI < c.driver.MinABI || node.ABI > c.driver.MaxABI {
		return fmt.Errorf("%w: the kernel's %s driver has ABI version %d, and Verbena knows %d to %d",
			ErrUnsupported, c.Driver, node.ABI, c.driver.MinABI, c.driver.MaxABI)
	}
	return nil
}

var openCures = map[syscall.Errno]string{
	syscall.ENOENT: "the node is missing: in a container, pass it in with --device or an RDMA device plugin",
	syscall.EACCES: "this user may not read and write the node: change its mode or group, as rdma-core's udev rules do",
	syscall.EPERM:  "the container's device cgroup or network namespace forbids it: a mount is not enough, use --device or an RDMA device plugin",
}

func (c *candidate) openFile(kernel sys.Kernel) (sys.File, error) {
	if err := c.findDriver(); err != nil {
		return nil, err
	}
	file, err := kernel.Open(c.path)
	if errno, ok := errors.AsType[syscall.Errno](err); ok && openCures[errno] != "" {
		return nil, fmt.Errorf("%w (%s)", err, openCures[errno])
	}
	return file, err
}
