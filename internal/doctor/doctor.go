// Package doctor checks whether this process can use RDMA on this host, and
// gives the cure for each thing that stands in the way.
package doctor

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/cli"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/rdmanl"
)

// Status is the verdict of one check.
type Status string

// The verdicts. RDMA works despite a Warning, and not despite a Problem.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Problem Status = "problem"
)

// Finding is the outcome of one check.
type Finding struct {
	Check   string `json:"check"`
	Subject string `json:"subject,omitempty"` // a device, or DEVICE/PORT
	Status  Status `json:"status"`
	Detail  string `json:"detail"`
	Cure    string `json:"cure,omitempty"` // set unless Status is OK
}

// Findings are in the order of the checks.
type Findings []Finding

// Count returns the number of findings with a status.
func (f Findings) Count(status Status) (n int) {
	for _, finding := range f {
		if finding.Status == status {
			n++
		}
	}
	return n
}

// exam collects the findings about one subject.
type exam struct {
	kernel   sys.Kernel
	netlink  *rdmanl.Conn
	subject  string
	findings Findings
}

func (e *exam) ok(check, format string, args ...any) {
	e.add(OK, check, fmt.Sprintf(format, args...), "")
}

func (e *exam) add(status Status, check, detail, cure string) {
	e.findings = append(e.findings, Finding{Check: check, Subject: e.subject, Status: status, Detail: detail, Cure: cure})
}

// unexpected reports a failure that has no known cause.
func (e *exam) unexpected(check string, err error) {
	e.add(Problem, check, err.Error(), "sudo dmesg | tail   # the kernel may have logged why")
}

// Examine runs every check. It changes no setting, though the kernel may load
// an RDMA module on being asked about it.
func Examine() Findings {
	e := &exam{kernel: sys.Current()}
	var err error
	switch e.netlink, err = rdmanl.Dial(); {
	case errors.Is(err, sys.ErrNeedsLinux):
		e.add(Problem, "modules", sys.ErrNeedsLinux.Error(), "rpcping tcp HOST   # works on any system")
		return e.findings
	case errors.Is(err, rdmanl.ErrUnavailable):
		e.add(Problem, "modules", "the kernel has no RDMA support loaded", "sudo modprobe -a ib_uverbs rdma_ucm   # on the host"+ubuntuModules)
	case err != nil:
		e.unexpected("modules", err)
	default:
		defer func() { _ = e.netlink.Close() }()
		e.connectionManager()
		e.devices(e.namespaces())
	}
	e.lockedMemory()
	return e.findings
}

const ubuntuModules = "; Ubuntu has the modules in linux-modules-extra-$(uname -r)"

func (e *exam) connectionManager() {
	const abiVersion = 4
	switch node, err := e.netlink.CMCharDevice(); {
	case err != nil:
		e.add(Problem, "modules", "rdma_ucm is not loaded, so connections cannot be made; plain verbs work without it", "sudo modprobe rdma_ucm")
	case node.ABI != abiVersion:
		e.add(Problem, "modules", fmt.Sprintf("rdma_ucm has ABI version %d, and Verbena knows %d", node.ABI, abiVersion), upgrade)
	default:
		e.ok("modules", "ib_core and rdma_ucm are loaded")
		e.node(node)
	}
}

const upgrade = "uname -r   # use Linux 6.1 or later, with its own RDMA drivers"

// node tells apart the three ways in which a device node can refuse to open.
func (e *exam) node(node rdmanl.CharDevice) (opens bool) {
	path := "/dev/infiniband/" + node.Name
	inContainer := "docker run --device " + path + " ...   # in Kubernetes, request it from an RDMA device plugin"
	file, err := e.kernel.Open(path)
	switch {
	case err == nil:
		_ = file.Close() // nothing was written
		e.ok("node", "%s opens", path)
	case errors.Is(err, syscall.ENOENT):
		e.add(Problem, "node", path+" is missing",
			fmt.Sprintf("sudo mkdir -p /dev/infiniband && sudo mknod -m 666 %s c %d %d   # for a container: --device %[1]s, or an RDMA device plugin", path, node.Major, node.Minor))
	case errors.Is(err, syscall.EACCES):
		e.add(Problem, "node", "this user may not read and write "+path, "sudo chmod 666 "+path)
	case errors.Is(err, syscall.EPERM):
		e.add(Problem, "node", path+" exists, but the device cgroup forbids it: mounting it is not enough", inContainer)
	default:
		e.unexpected("node", err)
	}
	return err == nil
}

func (e *exam) namespaces() (exclusive bool) {
	system, err := e.netlink.System()
	switch {
	case err != nil:
		e.unexpected("namespaces", err)
		return false
	case system.SharedNamespaces:
		e.ok("namespaces", "shared mode: every network namespace sees every device")
	default:
		e.ok("namespaces", "exclusive mode: a device belongs to one network namespace")
	}
	if !system.CopyOnFork {
		e.add(Warning, "fork", "the kernel does not copy pinned pages on fork, so a child made by fork can corrupt transfers", upgrade)
	}
	return !system.SharedNamespaces
}

// The defaults are made to work within enoughLocked. Below leastLocked, not
// even one connection's queues and buffers fit.
const (
	enoughLocked = 8 << 20
	leastLocked  = 1 << 20
)

func (e *exam) lockedMemory() {
	const check = "locked memory"
	const cure = "sudo prlimit --memlock=unlimited --pid $$   # or LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker, " +
		"or sudo setcap cap_ipc_lock+ep PROGRAM"
	limit := e.kernel.LockLimit()
	detail := fmt.Sprintf("the limit is %v", cli.Size(limit))
	switch {
	case limit == sys.Unlimited:
		e.ok(check, "unlimited")
	case limit >= enoughLocked:
		e.ok(check, "%s", detail)
	case limit >= leastLocked:
		e.add(Warning, check, fmt.Sprintf("%s, and the defaults are made for %v", detail, cli.Size(enoughLocked)), cure)
	default:
		e.add(Problem, check, fmt.Sprintf("%s, too little for a connection; the defaults are made for %v", detail, cli.Size(enoughLocked)), cure)
	}
}

// excuse turns the problems among findings into warnings.
func excuse(findings Findings) {
	for i := range findings {
		if findings[i].Status == Problem {
			findings[i].Status = Warning
		}
	}
}

func healthy(findings Findings) bool {
	return !slices.ContainsFunc(findings, func(f Finding) bool { return f.Status == Problem })
}
